"""How long and how fast autofit plans to train."""

from madgpu.model.autofit.training_plan import TrainingPlan, learning_rate


def test_only_a_regression_on_folds_gets_a_longer_and_faster_schedule():
    def schedule(rows=1024, **kind):
        plan = TrainingPlan.of(rows, 100, 1, **kind)
        return plan.epochs, learning_rate(0, plan.peak_rate)

    assert schedule() == schedule(folds=True) == schedule(regression=True) == (40, 0.002)
    assert schedule(folds=True, regression=True) == (80, 0.004)
    assert schedule(10_000, folds=True, regression=True) == (40, 0.004)
