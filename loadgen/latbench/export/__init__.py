"""One result in other formats. `formats.FORMATS` lists them."""
