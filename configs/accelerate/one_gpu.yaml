# One GPU, or the CPU if there is none. Precision is set in the training config, not here.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
