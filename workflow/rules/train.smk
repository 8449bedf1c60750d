rule train:
    """Train and evaluate a shard of runs in one process. A run resumes from its checkpoint if it has one."""
    input:
        scheduler.get_train_inputs,
    output:
        touch(get_marker_path("train", "{job}")),
    priority: scheduler.get_priority
    threads: scheduler.get_thread_count
    resources:
        mem_mb=scheduler.get_memory_mb,
        runtime=scheduler.get_runtime_minutes,
        gres=scheduler.get_slurm_gres,
        gpu_percent=scheduler.get_gpu_percent if scheduler.gpus else 0,
        attempt=lambda wildcards, attempt: attempt,
    params:
        command=scheduler.get_command,
    container:
        scheduler.get_image if scheduler.uses_containers else None
    shell:
        "{params.command} train {wildcards.plan} {wildcards.job} {resources.attempt}"
