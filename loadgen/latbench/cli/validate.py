"""`latbench validate`: checks a manifest and its data with no server, and prints the plan."""

from latbench.cli.run import ManifestFile


def validate(file: ManifestFile) -> None:
    """Check a manifest and its data with no server, and print the plan."""
    from latbench.cli.outline import outline
    from latbench.manifest.reader import read_manifest

    for manifest in read_manifest(file):
        if manifest.spec:
            print(*outline(manifest.name, manifest.spec, file.parent), sep="\n")
