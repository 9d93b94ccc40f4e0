"""The tools that an API defines and its client runs: shells, editors, memory and the computer."""
