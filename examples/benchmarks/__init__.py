"""Each table is a module whose `measure_rows(options)` yields its rows, as dictionaries from column to value."""
