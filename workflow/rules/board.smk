rule render:
    """Aggregate the records, and render the leaderboard."""
    input:
        scheduler.get_render_inputs,
    output:
        touch(get_marker_path("render")),
    localrule: True
    shell:
        "{scheduler.host_command} render {wildcards.plan}"
