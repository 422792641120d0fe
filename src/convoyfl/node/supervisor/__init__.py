"""Starts, watches and ends worker processes, for the Director and the Envoys alike.

loop, turns                            a worker's life, and one worker after another
launch                                 its start, and all that it inherits
process, output, vitals                its messages, its prints and its signs of life
leftovers                              what remains if even its reaper is killed
environment, installation, versions    the packages that its flow needs
"""
