# The methods that need neither a GPU nor Framer's released weights.
runs:
  crossfade: --model crossfade
  minterpolate: --model minterpolate
  draft: --model draft
  flow: --model flow
  flow with 5 true tracks: --model flow --tracks opencv
