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

PLACES = {
    "whatever its caller names, which is listed here too": (
        "files.add_lines files.draft_for files.move_into_place files.write_atomically erasure.rewrite "
        "erasure.leave_out record_files.write_record_file sieve._sift_parquet sieve._sift_text"
    ),
    "memory, or a folder that ulter has just made for its work": (
        "cluster.on_cluster database.write_parts gather._flush gather.gather judgment_lists._parquet "
        "packaging.package pieces.save remote.download source.in_utf8 staging.stage staging.write two_tables._stage "
        "record_files.bytes_of_table record_packs.rewritten"
    ),
    ".ulter/, which holds only ulter's own files, and is never reached through a link": (
        "cache._note_checksum cache.fill cache.is_usable cache.trim_cache seals._write seals.thinned "
        "stamps.write_stamps versioning._take_stamps outside.kept processes.tethered retention.save "
        "server.prefect_server watcher._follow supervisor._publish supervisor._salt supervisor.run_service "
        "in_workspace.delete_parts in_workspace.empty_events in_workspace.publish in_workspace.withdraw "
        "in_workspace.write_parts segments.append segments.trim_segments workspace.fresh_scratch "
        "visitor_file.forget_visitors visitor_file.write_visitors"
    ),
    "a path that the user names, or by default a file of ulter's own naming in exports/": (
        "letor.write_proprank models.labels ranker.save registry.export"
    ),
    "only files that do not exist yet, or that hold exactly what ulter would write": (
        "analysis.simulate demo.prepare pipeline._publish pipeline.init versioning.repository archive._store"
    ),
    "lines added to a list in the workspace; the others stay": (
        "forgotten._new_key forgotten.add outside.name_it ownership.note_recorded workspace.create "
        "workspace.hide_from_dvc"
    ),
    "forgotten.txt, whose entries are all kept in a safer form": "forgotten.open",
    "the workspace's DVC files: data.dvc if it tracks data/, a damaged lock, and the no_scm setting": (
        "versioning._follow_git versioning._record"
    ),
    "a DVC object whose content does not match its hash": "versioning.is_intact",
    "this registered model's own claim in the cache and the remote": "ownership.write_claim",
    "DVC objects of this workspace's data versions, unless anything else refers to them": (
        "archive.add_version archive.delete archive.delete_cached_copy retention.drop_old_versions"
    ),
    "the records of the users who were named, and ulter's own drafts and derived files; nothing behind a link": (
        "forgetting._remove_derived_files forgetting.carry_out"
    ),
    "expired records of a validated log; nothing behind a link": "retention.drop_old_records",
    "copies in data/clicks/pulled/ that the source has replaced, and drafts of them; nothing behind a link": (
        "pulling._drafts pulling._objects pulling.put"
    ),
    "drafts of the stream's record, new files made of them, and their journal": (
        "pulled_record._commit pulled_record._move_drafts"
    ),
    "files of the record that this process wrote": "recorder._write recorder.merge",
    "mlruns/: a draft of its database, and models that are moved there from .ulter/": (
        "store._draft store._rescue_models"
    ),
    "this workspace's MLflow runs, in the experiment that the settings name": (
        "lifecycle.register tracking.finish_run tracking.note_unchanged tracking.start_run "
        "lifecycle.decide tracking._log_details tracking._open_experiment"
    ),
    "aliases, tags and files of the registered model that the settings name": (
        "registry._move registry._record registry.add registry.attach_live_test registry.tag "
        "registry._with_every_form_allowed registry.follow_the_service renewal._store"
    ),
}


def is_destructive(call):
    name = getattr(call.func, "attr", getattr(call.func, "id", ""))
    texts = [own.value for own in call.args if isinstance(own, ast.Constant) and isinstance(own.value, str)]
    if name in ("replace", "rename"):  # a path's takes one argument, unlike a string's or a frame's
        return isinstance(call.func, ast.Attribute) and len(call.args) == 1 and not call.keywords and moves(call)
    if name == "open":
        return bool({"w", "wb", "a", "ab", "r+b"} & set(texts))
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
    assert sorted(places()) == sorted(" ".join(PLACES.values()).split())
