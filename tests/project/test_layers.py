"""What `make lint`'s layers cannot say: who may ask what kind a table is, and that names are not reused."""

import ast
import re
from collections import Counter
from pathlib import Path

import fxembed

ROOT = Path(fxembed.__file__).parent
SOURCES = {path.relative_to(ROOT): path.read_text("utf-8") for path in ROOT.rglob("*.py")}


def test_no_package_tests_for_another_ones_kind_of_table():
    homes = {"TableWeight": "tables", "PrunedStore": "stores", "Pruner": "stores", "ShardedStore": "sharding"}
    asking = [
        f"{path}: {kind}"
        for path, source in SOURCES.items()
        for kind, home in homes.items()
        if path.parts[0] != home and re.search(rf"(isinstance\(.*|type\(.*\) is (not )?)\b{kind}\b", source)
    ]
    assert asking == []


def test_each_class_name_has_one_meaning():
    classes = (node for source in SOURCES.values() for node in ast.parse(source).body)
    names = Counter(node.name.lstrip("_") for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
