# One process and a bare model: the baseline for everything else.
name: single
data: none
