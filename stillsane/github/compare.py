"""`command: compare`: compares a candidate target with the current target's baseline. Stores no state."""

from stillsane.commands.compare import CompareOptions, run_compare, select_targets
from stillsane.core.errors import StillsaneError
from stillsane.core.policy import select_exit_code
from stillsane.github.cache import use_cached_vectors
from stillsane.github.context import ActionContext
from stillsane.github.publishing import apply_excerpt_policy, publish_report, write_files


def run_compare_step(action: ActionContext) -> int:
    inputs = action.inputs
    if len(inputs.targets) > 2:
        raise StillsaneError(
            f"`targets` has {len(inputs.targets)} names, and `compare` takes two.",
            "Name the current target, and then the one to try.",
        )
    project, secrets = action.load()
    current, candidate, *_ = *inputs.targets, None, None
    options = CompareOptions(
        current,
        candidate,
        action.select_probe_ids(project),
        max_calls=inputs.max_calls,
        max_cost_usd=inputs.max_cost,
    )
    action.reject_process_targets([select_targets(project, options)[1]])
    with use_cached_vectors(action, project.config.embedder):
        report = apply_excerpt_policy(action, run_compare(project, secrets, options))
    write_files(action, report, project.state_dir)
    publish_report(action.runner, report)
    return select_exit_code(report, action.fail_on, is_action_step=True)
