"""Timings beside the peers. Nothing here needs the command line's libraries."""
