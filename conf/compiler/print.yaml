# Prints each graph that dynamo captures, then runs it as it is.
name: print
backend: print
