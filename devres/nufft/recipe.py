"""The old name of a part of `plan.py`."""

from devres.nufft.plan import Recipe, _recipe, recipe_for

__all__ = ["Recipe", "_recipe", "recipe_for"]
