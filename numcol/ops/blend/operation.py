"""The two steps of blending, declared. They have no spec, since only `map_patches` calls them."""

from typing import Any

from numcol.ops.blend.plan import BlendPlan, SettlePlan
from numcol.ops.operation import Operation


class Blend(Operation):
    name = "blend"

    @staticmethod
    def algorithm(plan: BlendPlan) -> Any:
        from numcol.ops.blend import adding

        return adding.algorithm(plan)


class Settle(Operation):
    name = "settle"

    @staticmethod
    def algorithm(plan: SettlePlan) -> Any:
        from numcol.ops.blend import settling

        return settling.algorithm(plan)
