"""The main job from end to end, with a real Trainer and a real S3 server."""

import pytest

from harness.checkpoints import read_files
from harness.scenes import OVERHEAD, checkpoints, listing, tiers_by_step


@pytest.mark.s3
@pytest.mark.framework
@pytest.mark.both_data_paths
@pytest.mark.timeout(400)
def test_trainer_resumes_to_the_same_weights_after_losing_its_node(node, archive, data_path, train):
    node.mount(foreground=False, mirror_every=2)
    assert node.status()["data_path"] == data_path
    trained = train("hf_trainer", "save", node / "run")
    node.wait("run")

    assert tiers_by_step(node) == {4: "archive", 8: "both", 10: "local", 12: "both"}
    assert archive.names("run") == checkpoints(4, 8, 12)
    for name in sorted(checkpoints(4, 8, 12)):
        files = read_files(node / "run" / name)
        assert {"model.safetensors", "optimizer.pt", "trainer_state.json"} <= files.keys()
        assert archive.files(f"run/{name}") == files

    node.replace()
    assert listing(node / "run") == checkpoints(4, 8, 12)
    assert node.transferred("downloaded") < 3 * OVERHEAD
    output = train("hf_trainer", "resume", node / "run", whole=True).splitlines()
    assert "starting from step 12" in output
    assert trained in output
