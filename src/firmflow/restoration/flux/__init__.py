"""`Result.measure`: the flux of labelled regions, with intervals."""
