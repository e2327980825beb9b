# For teams with their own Prefect server. Install agem where the workers run, then:
#
#   export AGEM_SOURCE=/data/photos AGEM_STORE=/data/index
#   prefect work-pool create agem --type process
#   prefect --no-prompt deploy --all
#   prefect worker start --pool agem
#
# Parameters are stored on the server, so give credentials to the workers' environment, not to these URLs.
name: agem

# The flows come from the installed package: there is no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

deployments:
  - name: nightly
    entrypoint: agem.flows.index.agem_index
    parameters:
      source: "{{ $AGEM_SOURCE }}"
      store: "{{ $AGEM_STORE }}"
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    triggers:
      # One run at the end of each 10-second window that had an arrival event.
      - type: event
        name: agem-arrivals-nightly
        expect: [agem.arrival]
        match:
          prefect.resource.id: agem.collection.nightly
        within: 10
        schedule_after: 10
        parameters:
          arrivals: true
    concurrency_limit:
      limit: 1
      collision_strategy: ENQUEUE
    work_pool:
      name: agem

  - name: nightly
    entrypoint: agem.flows.train.agem_train
    parameters:
      store: "{{ $AGEM_STORE }}"
    work_pool:
      name: agem
