"""What the Director and the Envoys have in common: settings, a journal, supervision, monitoring.

Beside the three packages, `folder` locks a node's folder and lets commands wake it, `background`
lets nothing fail unseen, and `crashpoints` names the moments at which tests kill a node.
"""
