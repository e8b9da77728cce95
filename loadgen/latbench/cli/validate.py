"""`latbench validate`: checks a manifest and its data with no server, and prints the plan."""

from latbench.cli.run import ManifestFile


def validate(file: ManifestFile) -> None:
    """Check a manifest and its data with no server, and print the plan."""
    from latbench.manifest import read_manifest
    from latbench.planning.outline import outline

    for manifest in read_manifest(file):
        if manifest.spec:
            print(*outline(manifest.name, manifest.spec, file.parent), sep="\n")
