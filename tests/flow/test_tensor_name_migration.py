"""Tensor names from before format version 3 map to the current ones."""

import pytest

from framer.flow.baselines import BASELINE_NETWORKS
from framer.flow.loading import create_backbone
from framer.flow.refiner import RefinementUNet
from framer.migrations.flow_weights import migrate_state_dict, migrate_tensor_name

# One tensor of each renamed module, as release 0.2 named it.
VERSION_2_NAMES = {
    "flow": [
        "searching.look.encode.0.0.weight",
        "matching.look.describe.weight",
        "matching.before.0.0.weight",
        "refining.after.1.bias",
        "painting.3.weight",
    ],
    "amt-s": [
        "network.describer.conv1.weight",
        *(f"network.updates.1.{module}.0.weight" for module in ("likeness", "motion", "mix")),
    ],
    "ema-vfi": [
        "network.halvings.1.0.weight",
        "network.gather.6.bias",
        *(f"network.stages.1.{module}.weight" for module in ("before", "after")),
        *(f"network.stages.0.blocks.3.{module}.bias" for module in ("place", "motion", "widen", "smooth", "narrow")),
    ],
}


def get_state_dict(name):
    architecture = {"searching": 16} if name == "flow" else {"width": 0.125}
    return create_backbone(name, **architecture).state_dict()


@pytest.mark.parametrize("name", VERSION_2_NAMES)
def test_version_2_names_map_to_distinct_tensors(name):
    migrated_names = set(map(migrate_tensor_name, VERSION_2_NAMES[name]))
    assert len(migrated_names) == len(VERSION_2_NAMES[name])
    assert migrated_names <= set(get_state_dict(name))


def test_current_names_are_unchanged():
    for state_dict in [RefinementUNet().state_dict(), *map(get_state_dict, ["flow", *BASELINE_NETWORKS])]:
        assert list(migrate_state_dict(state_dict)) == list(state_dict)


def test_checkpoint_prefix_is_preserved():
    assert migrate_tensor_name("exp_avg/painting.3.bias") == "exp_avg/synthesis_head.3.bias"
