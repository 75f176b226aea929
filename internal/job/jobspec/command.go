package jobspec

import (
	"fmt"
	"strings"

	"github.com/hashicorp/hcl/v2/hclwrite"
)

// Command is what `muster run -- COMMAND` was given.
type Command struct {
	Name, Type string
	Count      uint32
	// Cron and Retries are for batch work.
	Cron    string
	Retries uint32
	// With an Image the task is a container, and Argv may be empty.
	Image string
	Argv  []string
}

// File returns the job file that the command stands for.
func (c Command) File() string {
	var schedule, policy string
	if c.Cron != "" {
		schedule = fmt.Sprintf("\nperiodic {\ncrons = [%s]\n}\n", quoted(c.Cron))
	}
	// The interval is long enough for the attempts never to be counted afresh.
	retries := fmt.Sprintf("attempts = %d\ninterval = \"87600h\"\ndelay = \"1s\"", c.Retries)
	switch strings.ToLower(strings.TrimSpace(c.Type)) {
	case "batch":
		policy = "restart {\nattempts = 0\n}\n\nreschedule {\n" + retries + "\n}"
	case "sysbatch":
		policy = "restart {\n" + retries + "\n}"
	case "system":
		policy = "update {\nmin_healthy_time = \"1s\"\nprogress_deadline = \"0s\"\nmax_parallel = 0\nstagger = \"0s\"\n}"
	default:
		policy = "update {\nmin_healthy_time = \"1s\"\nprogress_deadline = \"0s\"\n}"
	}
	driver, config := "raw_exec", []string{`fallback = "exec"`}
	if c.Image != "" {
		driver, config = "docker", []string{"image = " + quoted(c.Image)}
	}
	if len(c.Argv) > 0 {
		args := make([]string, len(c.Argv)-1)
		for i, arg := range c.Argv[1:] {
			args[i] = quoted(arg)
		}
		config = append(config, "command = "+quoted(c.Argv[0]), "args = ["+strings.Join(args, ", ")+"]")
	}
	return string(hclwrite.Format(fmt.Appendf(nil, `job %s {
type = %s
%s
group "main" {
count = %d

%s

task "main" {
driver = %q

config {
%s
}
}
}
}
`, quoted(c.Name), quoted(c.Type), schedule, c.Count, policy, driver, strings.Join(config, "\n"))))
}
