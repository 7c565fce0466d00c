# Printed by this command. Fill in the names in capitals, and leave out --dry-run to submit.
#   open-rl launch beaker configs/gsm8k.yaml beaker.image=USER/open-rl beaker.budget=BUDGET \
#     beaker.clusters=CLUSTER beaker.weka.BUCKET=/weka run_dir=/weka/USER/gsm8k --dry-run
version: v2
description: 'open-rl: gsm8k'
tasks:
- image:
    beaker: USER/open-rl
  context:
    priority: normal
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
        gpus_per_node: 1
      beaker:
        image: USER/open-rl
        budget: BUDGET
        clusters:
        - CLUSTER
        weka:
          BUCKET: /weka
  datasets:
  - source:
      weka: BUCKET
    mountPath: /weka
  resources:
    gpuCount: 1
    sharedMemory: 16GiB
  hostNetworking: false
  leaderSelection: false
budget: BUDGET
