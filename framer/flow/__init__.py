"""Flow-based frame interpolation with distance indexing (Zhong et al., 2023).

`distance` has the paper's method, `network` our network, and `baselines` the networks that the paper evaluates.
`classical` estimates the initial flow, and `synthesis` renders the frame. docs/flow.md shows the data flow.
"""
