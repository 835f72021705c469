"""The paths that users give."""

import os


def user_path(path: str | os.PathLike[str], needed: str) -> str:
    """With `~` expanded. It is no `Path`, which would make a file's name of "folder/".

    needed: how an error begins, as in "A plan needs a file".
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{needed}, given by its path, but got {type(path).__name__}.")
    if not (text := os.fspath(path)).strip():
        raise ValueError(f"{needed}, but the path is empty.")
    if "://" in text:
        raise ValueError(f"{needed} on a file system, but got {text!r}.")
    return os.path.expanduser(text)
