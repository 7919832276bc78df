"""Off-policy evaluation: the parts of `policy_evaluation.py`.

episodes, statistics   what the logged behaviour earned, and the scale of its values
dynamics               an ensemble of one-step models
drift_filter           their correction for dead time and a drifting, unlogged load
rare_rewards           large rewards that the models cannot predict
replay                 logged episodes under another policy
identifiability        whether the logs show the actions' effect
evaluator              all of the above for one dataset
intervals              the gain of a policy, with its confidence interval
evidence, report, figure   what the user reads
critics                fitted Q evaluation and its relatives, which give no interval
"""
