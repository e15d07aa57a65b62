# No compilation.
name: eager
backend: null
