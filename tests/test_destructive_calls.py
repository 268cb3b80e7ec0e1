"""Every place in ulter that deletes, renames or overwrites something, and whose data it may touch.

A new place fails this test until it is listed here. tests/ops/test_other_peoples_data.py tries the claims.
"""

import ast

from tests.helpers import ROOT

ALWAYS = {
    *("unlink", "rmtree", "rmdir", "write_text", "write_bytes", "write_table", "to_parquet", "copyfile", "copytree"),
    *("ParquetWriter", "copy_files", "put_file", "write_atomically", "add_lines", "move_into_place", "rewrite"),
    *("set_registered_model_alias", "set_registered_model_tag", "set_model_version_tag", "set_terminated"),
    *("log_dict", "log_text", "log_artifacts", "restore_experiment", "edit", "update_model_version"),
}

TEMPORARY = "a folder that ulter has just made, for as long as it works"
PRIVATE = ".ulter/, which holds only what ulter can make again, and is never reached through a link"
NAMED = "a path that the user names"
OWN_RUN = "the MLflow run that this pass of the pipeline made"
OWN_MODEL = "the registered model that the settings name"

WHOSE = {}


def is_destructive(call):
    name = getattr(call.func, "attr", getattr(call.func, "id", ""))
    texts = [own.value for own in call.args if isinstance(own, ast.Constant) and isinstance(own.value, str)]
    if name in ("replace", "rename"):  # a path's takes one argument, unlike a string's or a frame's
        return isinstance(call.func, ast.Attribute) and len(call.args) == 1 and not call.keywords and moves(call)
    if name == "open":
        return bool({"w", "wb", "a", "ab"} & set(texts))
    if name.startswith("delete"):
        return not ast.unparse(call.func).startswith("np.")
    return name in ALWAYS or ast.unparse(call.func) in ("os.remove", "os.replace", "os.rename", "shutil.move")


def moves(call):
    """pandas replaces values by a mapping, which is a constant."""
    return not ast.unparse(call.args[0]).rpartition(".")[2].isupper()


def places():
    found = set()
    for path in [*ROOT.glob("ulter/**/*.py"), *ROOT.glob("flows/*.py")]:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        members = [member for node in tree.body if isinstance(node, ast.ClassDef) for member in node.body]
        for function in (*tree.body, *members):
            calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
            if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef) and any(map(is_destructive, calls)):
                found.add(f"{path.stem}.{function.name}")
    return found


def test_each_place_says_whose_data_it_may_touch():
    assert sorted(places()) == sorted(WHOSE)
