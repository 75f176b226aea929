package pb

import "slices"

// PullAhead is the feature of a node that answers a Pull. No work requires it: a rollout
// does not wait for a node that lacks it.
const PullAhead = "pull-ahead"

// PullsImages reports whether a node may have to pull an image before it can start the group.
func (g *Group) PullsImages() bool {
	return slices.ContainsFunc(g.Tasks, func(t *Task) bool {
		driver, ok := t.GetDriver().(pullsImage)
		return ok && driver.pullsImage()
	})
}

// pullsImage is a case of Task.Driver whose tasks may run from an image in a registry.
type pullsImage interface{ pullsImage() bool }

func (driver *Task_Docker) pullsImage() bool { return driver.Docker.GetLoad() == "" }
