"""`ckptfs run` in a job of several nodes."""

import os
import signal

import pytest

from harness.jobs import dcp_parts, union
from harness.runs import daemon_of, preempt, python
from harness.system import eventually, remove_tree, throughout

PRELUDE = """
from harness.jobs import dcp_parts
rank = int(os.environ["SLURM_NODEID"])
def save_part(step):
    write_files(run / f"step-{step}", dcp_parts(2, step)[rank])
    say("saved")
"""


@pytest.fixture
def srun(start):
    """Starts a script on each node, with the variables that Slurm sets."""

    def launch(nodes, script, tasks_per_node=1):
        return [
            start(
                node,
                python(PRELUDE + script),
                {"env": {"SLURM_JOB_ID": "7", "SLURM_NNODES": "2", "SLURM_NODEID": str(rank)}},
                peer_address="127.0.0.1",
                mirror_every=100,
            )
            for rank, node in enumerate(nodes)
            for _ in range(tasks_per_node)
        ]

    return launch


def test_preempted_nodes_archive_their_last_whole_save_and_new_ones_resume(srun, new_node, archive):
    nodes = [new_node(), new_node()]
    tasks = srun(nodes, "save_part(1); input(); save_part(2); input()")
    for task in tasks:
        task.line()
    tasks[1].proceed()
    tasks[1].line()
    for task in tasks:
        preempt(task)
    for task in tasks:
        assert "may not be archived" not in task.finish(143)[1]
    assert archive.files("run/step-1") == union(dcp_parts(2, 1))
    for node in nodes:
        assert not node.is_mounted()
        remove_tree(node.cache)
    for task in srun(nodes, "say(Path(resume).name)", tasks_per_node=3):
        assert task.finish()[0] == "step-1\n"
    assert not any(node.is_mounted() for node in nodes)


@pytest.mark.parametrize("mounted", [False, True])
def test_a_crash_in_the_middle_of_a_save_archives_the_one_before(srun, new_node, archive, mounted):
    nodes = [new_node(), new_node()]
    for node in nodes if mounted else []:
        node.mount(mirror_every=100)
    tasks = srun(nodes, "save_part(1); input(); rank and save_part(2); sys.exit(3)")
    for task in tasks:
        task.line()
    for task in tasks:
        task.proceed()
    for task in tasks:
        assert "may not be archived" not in task.finish(3)[1]
    assert archive.files("run/step-1") == union(dcp_parts(2, 1))
    assert [node.is_mounted() for node in nodes] == [mounted, mounted]


@pytest.mark.parametrize("early", [0, 1])
def test_a_node_whose_command_has_ended_stays_for_the_others(srun, new_node, archive, early):
    nodes = [new_node(), new_node()]
    script = f"""
save_part(1)
if rank != {early}:
    input()
    (run / "merged").write_bytes((run / "step-1/__{early}_0.distcp").read_bytes())
    save(2)
"""
    tasks = srun(nodes, script)
    for task in tasks:
        task.line()
    eventually(lambda: nodes[early].row("run/step-1").get("safety") == "archived")
    throughout(lambda: tasks[early].poll() is None and nodes[early].status()["jobs"], 2)
    tasks[1 - early].proceed()
    for task in tasks:
        assert task.finish()[1] == ""
    assert archive.files("run")["merged"] == dcp_parts(2, 1)[early][f"__{early}_0.distcp"]
    assert archive.keys("run/checkpoint-2/")


@pytest.mark.long
@pytest.mark.only_long
@pytest.mark.timeout(400)
@pytest.mark.parametrize("lost", [0, 1])
def test_the_survivor_of_a_lost_node_fails_and_the_next_run_resumes(srun, new_node, lost):
    nodes = [new_node(), new_node()]
    tasks = srun(nodes, "save_part(1); input()")
    for task in tasks:
        task.line()
    nodes[0].do("wait", "run", "--replicated")
    os.kill(daemon_of(nodes[lost]), signal.SIGKILL)
    tasks[lost].kill()
    tasks[1 - lost].proceed()
    assert "may not be archived" in tasks[1 - lost].finish(1)[1]
    remove_tree(nodes[lost].cache)
    for task in srun(nodes, "say(Path(resume).name)"):
        assert task.finish()[0] == "step-1\n"
    assert not any(node.is_mounted() for node in nodes)
