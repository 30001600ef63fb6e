"""What may happen to a model's files while it is in use."""

import os
import shutil

import numpy as np

from tests.checkpoint import ggufs

FORMS = ["safetensors", "gguf"]


def copy_model(toy, folder, form):
    """Returns the file of weights in that new folder."""
    if form == "gguf":
        folder.mkdir()
        return ggufs.write(folder / "toy.gguf", *ggufs.convert(toy))
    return shutil.copytree(toy, folder) / "model.safetensors"


def retrained(file):
    """Its content, with a bit of the mantissa changed in the later weights, be they float32 or bfloat16."""
    content = np.fromfile(file, np.uint8)
    content[len(content) // 8 * 4 + 2 :: 4] ^= 0x20
    return content.tobytes()


def write_in_place(file):
    content = retrained(file)
    with file.open("r+b") as opened:
        opened.write(content)


def write_and_put_the_time_back(file):
    before = file.stat()
    write_in_place(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def copy_over(file):
    """As `cp` does, this first cuts the file to nothing."""
    file.write_bytes(retrained(file))


def begin_to_copy_over(file):
    file.write_bytes(file.read_bytes()[:100])


OVERWRITES = [write_in_place, write_and_put_the_time_back, copy_over, begin_to_copy_over]


def move_the_folder(file):
    return file.parent.rename(file.parent.with_name("moved")) / file.name


def change_the_mode(file):
    file.chmod(0o400)


def replace_atomically(file):
    new = file.with_name("new")
    new.write_bytes(retrained(file))
    new.replace(file)


def delete_the_folder(file):
    shutil.rmtree(file.parent)


HARMLESS = [move_the_folder, change_the_mode, replace_atomically, delete_the_folder]
