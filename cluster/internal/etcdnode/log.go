package etcdnode

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"go.uber.org/zap/zapcore"
)

// harmlessPhrases mark the errors that etcd logs in the ordinary course of things.
var harmlessPhrases = slices.Concat(notAdmittedPhrases, []string{
	"closed",                   // etcd has closed its own listeners.
	"missing term information", // etcd makes a check too early on a new member, and soon repeats it.
	"permanently removed",      // A member is leaving.
	"server stopped",           // A member is leaving.
	"learner is not ready",     // The promotion is tried again.
})

func containsAny(text string, phrases []string) bool {
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(text, phrase) })
}

// logCore is a zapcore.Core that passes etcd's log on to the node's. Only errors
// keep their level. etcd's warnings are about events that Muster handles and
// reports in its own words, so they are logged for debugging.
type logCore struct {
	log *slog.Logger
	dir Dir
}

func (c logCore) Enabled(level zapcore.Level) bool {
	if level >= zapcore.ErrorLevel {
		return true
	}
	return level >= zapcore.InfoLevel && c.log.Enabled(context.Background(), slog.LevelDebug)
}

func (c logCore) With([]zapcore.Field) zapcore.Core { return c }

func (logCore) Sync() error { return nil }

func (c logCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c logCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	details := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(details)
	}

	cause := fmt.Sprint(details.Fields["error"])
	harmless := entry.Level == zapcore.ErrorLevel && containsAny(entry.Message+cause, harmlessPhrases)
	level := slog.LevelError
	if entry.Level < zapcore.ErrorLevel || harmless {
		level = slog.LevelDebug
	}
	c.log.Log(context.Background(), level, "etcd: "+entry.Message, "details", details.Fields)
	return nil
}

// OnWrite implements zapcore.CheckWriteHook. It ends the process where etcd would panic. That
// may be on any of etcd's goroutines, with locks held, so nothing can be shut down in order.
func (c logCore) OnWrite(entry *zapcore.CheckedEntry, _ []zapcore.Field) {
	c.log.Error(c.dir.fatalError(entry.Message).Error())
	os.Exit(1)
}
