"""Methods as data. Nothing here imports torch, so that listing recipes is instant."""

from tailwise.config.catalogue import find_recipe, list_recipes
from tailwise.config.recipe import ComponentConfig, NetworkSpec, Phase, Recipe

__all__ = ["ComponentConfig", "NetworkSpec", "Phase", "Recipe", "find_recipe", "list_recipes"]
