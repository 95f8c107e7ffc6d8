"""Generated problems in English, for the demo, for primers and for trying the package without data."""

from .chains import generate_chains, generate_routes
from .families import generate_families
from .places import generate_places
from .rules import generate_problems

__all__ = ["generate_chains", "generate_families", "generate_places", "generate_problems", "generate_routes"]
