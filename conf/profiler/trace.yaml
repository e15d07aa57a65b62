# One chrome trace per rank, recorded after the timed steps of the first launch.
name: trace
trace: true
steps: 3
