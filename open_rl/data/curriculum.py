"""Retires the tasks that the policy always solves, so that training stops drawing them."""

from open_rl.config import CurriculumConfig
from open_rl.types import Group


class Curriculum:
    """Counts each task's consecutive solved groups, and retires a task that has enough.

    :param config: When a task retires. With None, no task ever does.
    :param tasks: The number of training tasks.
    :param streaks: The number of consecutive solved groups so far, by task index.
    """

    def __init__(
        self, config: CurriculumConfig | None, tasks: int, streaks: dict[int, int]
    ) -> None:
        self._config, self._tasks, self.streaks = config, tasks, dict(streaks)
        self.retired = {task for task in streaks if self._has_retired(task)}

    def note(self, task: int, group: Group) -> None:
        """Extend the task's streak if every episode of `group` is solved, and else reset it."""
        if self._config is None:
            return
        goal = 1.0 if self._config.solved_reward is None else self._config.solved_reward
        if group.passes(goal) == len(group.episodes):
            self.streaks[task] = self.streaks.get(task, 0) + 1
        else:
            self.streaks.pop(task, None)
        (self.retired.add if self._has_retired(task) else self.retired.discard)(task)

    @property
    def all_retired(self) -> bool:
        return len(self.retired) == self._tasks

    def skips(self, task: int) -> bool:
        """Return whether a draw of this task should be skipped.

        Once every task has retired, none is skipped: the run is about to end, and any task can fill
        its last step.
        """
        return task in self.retired and not self.all_retired

    def _has_retired(self, task: int) -> bool:
        return bool(self._config and self.streaks.get(task, 0) >= self._config.retire_after)
