from latbench.plan.scheduler import shuffled_rounds as shuffled_rounds
