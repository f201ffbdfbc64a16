"""The union of a job's parts is judged as one node's save is, and `join` says what was lost."""

import os

import pytest

from harness.checkpoints import read_files, torch_bytes, write_files
from harness.jobs import awaited, join, join_as, save_parts, settle, together, union
from harness.scenes import in_new_process
from harness.system import eventually

LAYOUTS = {
    "unlisted": ("step-{}", ["rank0.pt", "rank1.pt"]),
    "deepspeed": (
        "global_step{}",
        [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in (0, 1)],
    ),
}


def parts_of(files, step):
    return [{name: torch_bytes(seed=(name, step))} for name in files]


def rejoin(nodes):
    """The name that all print, and what each says on stderr."""
    results = together(lambda rank: join_as(nodes[rank], rank, 2, job="next"), range(2))
    assert [result.returncode for result in results] == [0, 0], results
    (name,) = {os.path.basename(result.stdout.strip()) for result in results}
    return name, [result.stderr for result in results]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("new_nodes", [False, True], ids=["same nodes", "new nodes"])
def test_a_rank_that_dies_after_its_mkdir_tears_the_save(new_job, layout, new_nodes):
    name, files = LAYOUTS[layout]
    nodes = new_job(2)
    whole = save_parts(nodes, name.format(1), parts_of(files, 1))
    settle(nodes)
    if new_nodes:
        assert join([node.replace() for node in nodes], "second") == name.format(1)

    (nodes[1] / "run" / name.format(2)).mkdir()
    write_files(nodes[0] / "run" / name.format(2), parts_of(files, 2)[0])
    eventually(lambda: "rank 1 has no files" in awaited(nodes[0]), timeout=60)
    resume, said = rejoin(nodes)
    assert resume == name.format(1)
    assert f"{name.format(2)} could not be committed" in said[0] and "was set aside" in said[0]
    assert nodes[0].archive.names("run") == {name.format(1)}
    assert read_files(nodes[1] / "run" / resume) == whole


def test_a_directory_that_only_rank_0_renames_is_not_committed_by_half(new_job):
    nodes = new_job(2)
    save_parts(nodes, "step-1.tmp", parts_of(["rank0.pt", "rank1.pt"], 1))
    os.rename(nodes[0] / "run/step-1.tmp", nodes[0] / "run/step-1")
    eventually(lambda: "rank 1" in awaited(nodes[0]), timeout=60)
    resume, said = rejoin(nodes)
    assert resume == ""
    assert all("no whole checkpoint to resume from" in text for text in said)
    assert "step-1.tmp was set aside" in said[1]
    assert nodes[0].archive.names("run") == set()


def test_a_union_with_fewer_files_is_doubtful_until_its_writer_saves_again(new_job):
    def parts(step, *kinds):
        return [
            union(parts_of([f"{kind}_rank{rank}.pt" for kind in kinds], step)) for rank in (0, 1)
        ]

    nodes = new_job(2)
    in_new_process(lambda: save_parts(nodes, "step-1", parts(1, "net", "ema")))
    settle(nodes)
    save_parts(nodes, "step-2", parts(2, "net"))
    settle(nodes)
    assert nodes[1].row("run/step-2")["state"] == "doubtful"
    assert nodes[1].latest("run").name == "step-1"

    save_parts(nodes, "step-3", parts(3, "net"))
    settle(nodes)
    assert rejoin(nodes) == ("step-3", ["", ""])
    assert [row["state"] for row in nodes[1].ls("run")] == ["sealed"] * 3


def test_a_job_in_which_some_ranks_never_write_still_commits(new_job):
    nodes = new_job(2)
    for step in (1, 2):
        save_parts(nodes, f"step-{step}", parts_of(["rank0.pt", "rank8.pt"], step))
        settle(nodes)
    eventually(lambda: nodes[0].row("run/step-1")["state"] == "sealed", "its writer went on")
    saved = save_parts(nodes, "step-3", parts_of(["rank0.pt", "rank8.pt"], 3))
    settle(nodes)
    assert read_files(nodes[1].latest("run")) == saved


def test_join_passes_over_a_doubtful_save_and_says_so(node):
    write_files(node.mount() / "run/step-1", union(parts_of(["net.pt", "ema.pt"], 1)))
    node.wait("run")
    in_new_process(lambda: write_files(node / "run/step-2", union(parts_of(["net.pt"], 2))))
    result = node.do("join", "run", "--nodes", 1)
    assert result.stdout.strip().endswith("step-1")
    assert "step-2 is doubtful" in result.stderr and "lacks ema.pt" in result.stderr
