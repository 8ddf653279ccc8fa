# Chooses one of the recipes here, to suit the data and the machines.
# stages/candidates.py has the rule. As the base of another recipe it sets nothing, like `basic`.
