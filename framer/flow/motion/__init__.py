"""The motion between two keyframes, as tensor code on the model's device.

`pair.KeyframePair` holds what all frames of an interval share. For each pair of keyframes:

1. A network estimates the optical flow in both directions, and `estimation` turns it into a `field.MotionField`. It
   makes the flow precise (`refinement`), fits the camera motion (`camera`), measures a change of lighting (`lighting`),
   detects occlusions, and recovers fast objects (`fast_object`, `small_objects`). For drags, regions and pairs that
   the network fails on (`summary`), the field comes from `framer.flow.classical`.
2. `overlays` removes static overlays, and `catmull_rom` fits curved trajectories through the neighboring keyframes.

For each frame, `splatting` projects the field onto that frame, where it is the backbone's initial flow.

A tensor that exists for both keyframes is *stacked*: its batch axis is [start; end]. A flow is in pixels of its own
resolution, and colors are in [0, 1].
"""
