"""Classical motion estimation: the motion for drags, regions and distant keyframes, and for the `draft` model.

`pair_analysis.PairAnalysis` is the entry point. For each pair of keyframes:

1. `estimation` selects a method and returns one `consistency.FlowEstimate` per keyframe. `rigid_motion` fits
   homographies to SIFT matches, and `fusion` merges them with dense optical flow by a Potts model (`potts`) and detects
   occlusions. `small_objects` and `learned_matches` recover the objects that this misses. `morphing` and `silhouettes`
   handle pairs that have no true correspondence.
2. `track_constraints` corrects the flow to satisfy the user's drags.
3. `splatting` orders the pixels by depth, and forward-warps them to each frame of the `draft` model with a z-buffer.

Lengths are in pixels at the analysis resolution (`PairAnalysis.work_size`), and intensities in 8-bit levels. In a pair
of values, index 0 belongs to the start keyframe and index 1 to the end keyframe.
"""
