import click

from benchmarks.runs.real import real
from benchmarks.runs.stand_in import stand_in
from benchmarks.runs.traced import traced

click.Group(commands=[stand_in, traced, real], help="Whole agent runs, directly and through Headway.")()
