"""Inputs of any size, and regkit under a memory cap."""

from pathlib import Path

from support import Spawned, write

IMAGES = [
    "data={train:{_name_:image-folder,root:images,transform:{_name_:resize,size:2}}}",
    "model={_name_:mlp,inputs:12,outputs:2}",
    "trainer={steps:1,batch_size:1}",
]


def capped(*arguments, expect=0, **variables):
    return Spawned("capped", arguments, variables).finish(expect)


def extend(text):
    with open("exp.yaml", "a") as file:
        file.write(text)


def variables(first, later, count):
    """`vars`, each written as `later` with the one before it in the place of @."""
    lines = [f"  v{n + 1}: &v{n + 1} {later.replace('@', f'v{n}')}\n" for n in range(count)]
    return f"vars:\n  v0: &v0 {first}\n{''.join(lines)}"


def code_of(mebibytes, files=1):
    """Beside parts.py, which could import it. Sparse, so that it costs no time to write."""
    write("bulk/__init__.py", "")
    with open("parts.py", "a") as file:
        file.write("\n\ndef later():\n    import bulk\n")
    for number in range(files):
        with Path(f"bulk/data{number}.py").open("wb") as file:
            file.truncate(int(mebibytes * 2**20 / files))
