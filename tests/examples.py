import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python_examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)
