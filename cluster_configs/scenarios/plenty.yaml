# Every zone has room for everything, and nothing goes wrong.
# Use it to see that a cluster file comes up at all.
capacity: []
