"""Image analysis: optical flow, feature matching, point tracking, segmentation, scene cuts and VGG features."""
