"""A result as HTML, JSON, Markdown, JUnit or CSV. `formats.FORMATS` lists them."""
