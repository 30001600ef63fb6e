"""Which of the host's files a container needs for a model. A link is of no use there without what it points to."""

from pathlib import Path, PurePosixPath

from leyden.checkpoint.gguf.discovery import part_paths


def mount(model: Path, inside: PurePosixPath, mounts: dict[str, str]) -> str:
    """Adds to `mounts`, which are by the path inside, and gives the model's path there."""
    repository = next((folder.parent for folder in model.parents if folder.name == "snapshots"), None)
    if repository:
        # A snapshot in the hub's cache is links into its repository's folder, and from there into the folder beside
        # it that all models share.
        mounts[str(inside)] = str(repository)
        if (shared := repository.parent / "blobs").is_dir():
            mounts[str(inside.parent / "blobs")] = str(shared)
        return str(inside / model.relative_to(repository))

    if not model.is_dir():
        mounts |= {str(inside / part.name): str(part.resolve()) for part in part_paths(model)}
        return str(inside / model.name)

    files = [path for path in model.rglob("*") if path.is_file() and ".git" not in path.relative_to(model).parts]
    if any(file.is_symlink() for file in files):
        mounts |= {str(inside / file.relative_to(model)): str(file.resolve()) for file in files}
    else:
        mounts[str(inside)] = str(model)
    return str(inside)
