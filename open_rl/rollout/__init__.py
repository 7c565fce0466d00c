"""Takes tasks and the trainer's weights, and gives scored, packed steps and evaluations.

trainer ranks                      rollout process
RolloutClient ---- asks for -----> RolloutService
WeightPublisher -- weights ------>   RolloutStream, Evaluator: which groups to run, and when
                                     GroupRunner: one task, sampled several times and scored
                                     EpisodeRunner: the turns of one attempt
"""
