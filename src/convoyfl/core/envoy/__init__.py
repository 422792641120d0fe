"""An Envoy's decisions, without I/O and without a clock.

site            the run and its task; start here
conversation    which of the Director's orders count, and when to ask for what was missed
worker          the one process in which the site's steps run
holding         what the site keeps of a run across restarts
commands        what these ask the shell to do
"""
