"""The examples of docs/guide.md, with local models in place of the hub's."""

import re
from pathlib import Path


def examples(model_folder, *, distributed):
    text = (Path(__file__).parents[2] / "docs" / "guide.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    code = "\n".join(block for block in blocks if ("init_process_group" in block) == distributed)
    code, count = re.subn(r'(?m)^name = ".*"$', f"name = {str(model_folder)!r}", code)
    assert count == 1
    mixture = f"mixture_name = {str(model_folder.parent / 'mixture')!r}"
    return re.sub(r'(?m)^mixture_name = ".*"$', mixture, code)
