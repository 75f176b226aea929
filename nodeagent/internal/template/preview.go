package template

import (
	"context"
	"maps"

	"muster/internal/job/render"
	"muster/nodeagent/internal/taskenv"
)

// PreviewEnv returns the environment that a task's templates would give it now, and writes no file.
// It leaves out the templates whose text is in a file that is not there, and then reports that the result is not complete.
func PreviewEnv(ctx context.Context, config Config, task *Task) (env *taskenv.Env, complete bool, err error) {
	m := NewManager(config)
	defer m.Close()

	complete = true
	secrets := map[string]string{}
	for _, spec := range task.Templates {
		if !spec.Env {
			continue
		}
		if spec.Source != "" && !task.Dir.Exists(task.Env.Expand(spec.Source)) {
			complete = false
			continue
		}
		room := &turn{limiter: config.Limiter}
		result, err := m.evaluate(ctx, task, spec, room, false)
		room.release()
		if err != nil {
			return nil, false, wrapError(spec, err)
		}
		variables, err := render.ParseEnv(result.Text)
		if err != nil {
			return nil, false, wrapError(spec, err)
		}
		maps.Copy(secrets, variables)
	}
	return task.Env.WithSecrets(secrets), complete, nil
}
