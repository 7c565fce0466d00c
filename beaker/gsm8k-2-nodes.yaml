# Printed by this command. Fill in the names in capitals, and leave out --dry-run to submit.
#   open-rl launch beaker configs/gsm8k.yaml beaker.image=USER/open-rl beaker.budget=BUDGET \
#     beaker.clusters=CLUSTER beaker.weka.BUCKET=/weka run_dir=/weka/USER/gsm8k \
#     resources.nodes=2 resources.gpus_per_node=8 beaker.priority=high beaker.min_runtime=1h \
#     wandb.project=open-rl beaker.secrets.WANDB_API_KEY=SECRET_NAME --dry-run
version: v2
description: 'open-rl: gsm8k'
tasks:
- image:
    beaker: USER/open-rl
  context:
    priority: high
    minRuntime: 3600000000000
    autoResume: true
  constraints:
    cluster:
    - CLUSTER
  name: gsm8k
  command:
  - sh
  - -c
  - printenv OPEN_RL_CONFIG > /tmp/config.yaml && exec python -m open_rl train /tmp/config.yaml
  envVars:
  - name: WANDB_API_KEY
    secret: SECRET_NAME
  - name: OPEN_RL_CONFIG
    value: |
      model: allenai/OLMo-2-0425-1B-Instruct
      run_dir: /weka/USER/gsm8k
      steps: 200
      data:
        train:
        - path: openai/gsm8k
          subset: main
          split: train
        eval:
        - path: openai/gsm8k
          subset: main
          split: test
        skip_bad_rows: true
      reward:
      - name: math
      rollout:
        prompts_per_step: 8
        samples_per_prompt: 16
        max_tokens: 512
      optim:
        lr: 1.0e-06
      resources:
        nodes: 2
        gpus_per_node: 8
      wandb:
        project: open-rl
      beaker:
        image: USER/open-rl
        budget: BUDGET
        clusters:
        - CLUSTER
        priority: high
        min_runtime: 1h
        weka:
          BUCKET: /weka
        secrets:
          WANDB_API_KEY: SECRET_NAME
  datasets:
  - source:
      weka: BUCKET
    mountPath: /weka
  resources:
    gpuCount: 8
    sharedMemory: 16GiB
  hostNetworking: true
  replicas: 2
  leaderSelection: true
  propagateFailure: true
  propagatePreemption: true
  synchronizedStartTimeout: 5400000000000
budget: BUDGET
