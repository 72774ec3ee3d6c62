# A replica of the model on each GPU of one machine. Change the GPU count with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
